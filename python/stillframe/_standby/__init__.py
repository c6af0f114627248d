"""The warm standby's half inside Python. src/supervisor/standby.h is the other.

It runs while the interpreter starts, before any of the job's code, under the name
_stillframe_standby. So it imports nothing of stillframe, and only what Python has loaded by then.
"""
