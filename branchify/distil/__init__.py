"""Teach one model to answer as any others do, on unlabelled inputs."""
