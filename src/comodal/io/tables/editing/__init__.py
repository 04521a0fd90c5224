"""Copying a table file with some cells changed, and every other cell verbatim."""
