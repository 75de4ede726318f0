"""`fedfit demo`: the real commands, in real processes, on a sample of Fashion-MNIST."""
