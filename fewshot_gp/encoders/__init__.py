"""Networks that turn images into features: frozen pre-trained encoders, and backbones that are trained here."""
