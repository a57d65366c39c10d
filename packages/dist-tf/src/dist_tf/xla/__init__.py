"""What keeps stock Keras's behaviour where the tuner, not the user, turns XLA on."""
