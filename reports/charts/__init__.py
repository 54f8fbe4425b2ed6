"""What each chart shows, as plain data. `reports.render` draws it."""
