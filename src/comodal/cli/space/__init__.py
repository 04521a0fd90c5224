"""The commands for shared spaces."""
