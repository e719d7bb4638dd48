"""The bundled applications, one in each module. `readers` has the code that reads their input files.

Only the classes and functions that the bundled configs name are public.
"""
