"""What it takes to run the engine and the API well under `bentoml serve`."""
