"""The program that runs inside the sandbox, where it can import only itself and the standard library.

A response and its tests never share a process. The tests call the response through a pipe and get plain data back, and
only the tests' process can report a pass. So a response gains nothing by exiting, printing, patching Python or
returning an object that equals everything, and it cannot read the answers that the tests expect.
"""
