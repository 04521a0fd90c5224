"""Writing a data set again in its own format, with the labels of some scenes changed."""
