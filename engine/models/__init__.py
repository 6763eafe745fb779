"""The training code of each model. `engine/model_specs.py` lists the models."""
