"""Views turn anchors into arrays, and say which anchors they can serve."""
