def print_pointers(settings, listeners):
    pass
