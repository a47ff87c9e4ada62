"""Writers of other people's layouts. Each first says what its layout cannot hold."""
