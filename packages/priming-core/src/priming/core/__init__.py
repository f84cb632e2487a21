"""What every task shares: losses, features, the training loop and the command line."""
