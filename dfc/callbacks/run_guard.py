def guard_of_run(*a):
    return "todo"
