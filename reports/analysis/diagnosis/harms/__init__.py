"""The spans in which users suffered, found with no thought for why. One file for each way of suffering."""
