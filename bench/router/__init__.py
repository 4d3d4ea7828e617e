"""The router's index beside Dynamo's: `python -m bench.router`."""
