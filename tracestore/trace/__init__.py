"""What a trace is: variables, structure, distribution codecs and recording."""
