"""The array-level parts that everything else is built from. They import nothing above them."""
