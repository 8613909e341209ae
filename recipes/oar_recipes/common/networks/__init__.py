"""Vision towers and decoders that several model families share."""
