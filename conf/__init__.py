"""Config groups: `model=46m` reads model/46m.yaml."""
