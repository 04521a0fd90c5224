"""The search app: a page and a JSON API over one space. It needs the `serve` extra."""
