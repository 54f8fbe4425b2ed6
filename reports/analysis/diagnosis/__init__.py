"""From the store to the incidents in it. `docs/architecture.md` has the whole of it on a page.

`lanes` fits the performance model to each model's requests. `harms` finds the spans in which users suffered, whatever
the reason. `attribution` replays each with one of the `causes` put back, which gives that cause's share. `on_record`
names a cause more exactly from what the `checks` saw in readings and logs. `unknowns` accounts for all that was not
found. `reports.documents` then tells it.
"""
