"""The fitting methods: one module each, listed in `registry`."""
