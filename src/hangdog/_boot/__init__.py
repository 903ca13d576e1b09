"""The folder that goes on the PYTHONPATH of a job. It holds nothing but a `sitecustomize`."""
