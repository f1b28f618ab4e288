"""Many runs under one folder, on Optuna."""
