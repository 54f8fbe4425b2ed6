"""One check in each file, found by being here.

A check has `CODES` and `check(context)`, which yields findings, or says for a code why it is ruled out or could
not be checked.
"""
