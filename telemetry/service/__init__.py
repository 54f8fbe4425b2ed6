"""The timeline: was each lane being served, second by second? Every verdict on that comes from here."""
