class Rollouts:
    def __init__(self, *a):
        pass
