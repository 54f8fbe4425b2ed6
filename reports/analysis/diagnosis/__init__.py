"""From the store to the incidents in it, in four steps.

`expectation` learns what a request should cost. `harms` finds the spans in which users suffered, whatever the reason.
`causes` says why, from how each span differs from the calm time around it, and from what the `checks` saw in the
servers' own readings and logs. `reports.documents` then tells it.
"""
