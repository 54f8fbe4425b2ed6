"""`tidegauge predict`: its flags, its traffic, and the runs that it stores."""
