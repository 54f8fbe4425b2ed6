"""One module for each document: the words and the layout of a typed result. None of them queries the store."""
