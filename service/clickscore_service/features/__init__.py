"""From a request and the stored records to a model's inputs."""
