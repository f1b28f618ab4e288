"""The trainers that distrl is compared with. These modules run in the peers' environment, which has no distrl."""
