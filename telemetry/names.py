"""What may stand in the name of a job or of a kind of traffic."""

# Letters and digits of any script, and the marks that accents and some scripts' vowels are written with
NAME_CHARS = r"\w\u0300-\u036f\u0483-\u0487\u0591-\u05bd\u064b-\u065f\u0900-\u0dff\u0e31-\u0e4e\u3099\u309a"
