"""A ranking as a folder that a C++ program runs from. Its C++ is native/export/bundle/."""
