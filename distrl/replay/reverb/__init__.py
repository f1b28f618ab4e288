"""Tables on a Reverb server. No other part of replay knows Reverb or gRPC."""
