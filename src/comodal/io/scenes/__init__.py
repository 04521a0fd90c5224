"""Reading scenes: one module a format, their registry, and the join between inputs."""
