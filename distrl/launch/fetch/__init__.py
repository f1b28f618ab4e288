"""`distrl fetch`: the volumes of a run on Kubernetes, as one folder on this machine."""
