"""The native functions that a `Table` is made of, besides kernels and CPython's C API.

Each takes up to three words and returns one. They reach Python objects through the stable C API
only, never by an offset.
"""

import ctypes
import functools
import re
from collections.abc import Callable
from typing import Any

from rlkit.capture.cpu.compiler import compiler

DICT_COUNTERS = 8192

_SOURCE = """
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyLong_FromLongLong(i64)
declare ptr @PyObject_CallNoArgs(ptr)
declare ptr @PyObject_Type(ptr)
declare i32 @PyObject_IsInstance(ptr, ptr)
declare i32 @PyType_IsSubtype(ptr, ptr)
declare double @PyFloat_AsDouble(ptr)
declare i32 @PyDict_Next(ptr, ptr, ptr, ptr)
declare i64 @PyDict_Size(ptr)
declare ptr @PyObject_GenericGetDict(ptr, ptr)
declare ptr @PyObject_GetAttr(ptr, ptr)
declare i32 @PyObject_RichCompareBool(ptr, ptr, i32)
declare i32 @PyObject_GetBuffer(ptr, ptr, i32)
declare i32 @PyBuffer_ToContiguous(ptr, ptr, i64, i8 signext)
declare void @PyBuffer_Release(ptr)
declare i32 @memcmp(ptr, ptr, i64)
declare ptr @PyIter_Next(ptr)
declare ptr @PyErr_Occurred()
declare void @PyErr_Clear()
declare void @Py_DecRef(ptr)
declare ptr @PyCFunction_NewEx(ptr, ptr, ptr)
declare i32 @timespec_get(ptr, i32)
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_Restore(ptr, ptr, ptr)
declare ptr @PyObject_GetItem(ptr, ptr)
declare i32 @PyObject_SetItem(ptr, ptr, ptr)
declare ptr @PyNumber_Add(ptr, ptr)
declare ptr @memmove(ptr, ptr, i64)
%Row = type {ptr, ptr, ptr, ptr, i64}

; Counts each time that Python's objects may have changed: before a run, and in its calls back.
@python_turns = internal global i64 1
define internal void @count_python_turn() nounwind {
  %before = load i64, ptr @python_turns
  %after = add i64 %before, 1
  store i64 %after, ptr @python_turns
  ret void
}

; Calls each row's function with its three arguments, until one does not return the row's last
; word. Returns the number of that row, from 1, or 0.
define internal i64 @run_rows(ptr %rows) nounwind {
start:
  br label %test
test:
  %done = phi i64 [0, %start], [%number, %run]
  %cells = getelementptr %Row, ptr %rows, i64 %done
  %row = load %Row, ptr %cells, align 1
  %function = extractvalue %Row %row, 0
  %finished = icmp eq ptr %function, null
  br i1 %finished, label %end, label %run
run:
  %a = extractvalue %Row %row, 1
  %b = extractvalue %Row %row, 2
  %c = extractvalue %Row %row, 3
  %expected = extractvalue %Row %row, 4
  %result = call i64 %function(ptr %a, ptr %b, ptr %c)
  %number = add i64 %done, 1
  %fine = icmp eq i64 %result, %expected
  br i1 %fine, label %test, label %end
end:
  %stopped = phi i64 [0, %test], [%number, %run]
  ret i64 %stopped
}

; `run_rows` as a Python built-in, whose `self` is a tuple that starts with the rows as bytes.
define internal ptr @run_table(ptr %self) nounwind {
  %bytes = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %rows = call ptr @PyBytes_AsString(ptr %bytes)
  call void @count_python_turn()
  %stopped = call i64 @run_rows(ptr %rows)
  %error = call ptr @PyErr_Occurred()
  %fine = icmp eq ptr %error, null
  br i1 %fine, label %answer, label %raise
answer:
  %object = call ptr @PyLong_FromLongLong(i64 %stopped)
  ret ptr %object
raise:
  ret ptr null
}

; Makes that built-in from a `PyMethodDef`, in which 4 is `METH_NOARGS`.
@name = internal constant [4 x i8] c"run\\00"
@method = internal constant {ptr, ptr, i32, ptr} {ptr @name, ptr @run_table, i32 4, ptr null}
define ptr @rlkit_new_runner(ptr %self) nounwind {
  %runner = call ptr @PyCFunction_NewEx(ptr @method, ptr %self, ptr null)
  ret ptr %runner
}

; `groups` holds triples, and then 0: an address, the word that was there when some rows last
; passed, and those rows. Runs the rows whose word has changed.
define i64 @rlkit_run_if_changed(ptr %groups) nounwind {
start:
  br label %test
test:
  %group = phi ptr [%groups, %start], [%following, %read], [%following, %keep]
  %address = load ptr, ptr %group
  %finished = icmp eq ptr %address, null
  br i1 %finished, label %end, label %read
read:
  %cell = getelementptr i64, ptr %group, i64 1
  %following = getelementptr i64, ptr %group, i64 3
  %word = load i64, ptr %address
  %seen = load i64, ptr %cell
  %same = icmp eq i64 %word, %seen
  br i1 %same, label %test, label %run
run:
  %last = getelementptr i64, ptr %group, i64 2
  %table = load ptr, ptr %last
  %failed = call i64 @run_rows(ptr %table)
  %fine = icmp eq i64 %failed, 0
  br i1 %fine, label %keep, label %end
keep:
  store i64 %word, ptr %cell
  br label %test
end:
  %differ = phi i64 [0, %test], [1, %run]
  ret i64 %differ
}

; The address of what `descriptor`, whose `tp_descr_get` is `get`, gives for `object`; or 0.
define i64 @rlkit_read_field(ptr %get, ptr %descriptor, ptr %object) nounwind {
  %value = call ptr %get(ptr %descriptor, ptr %object, ptr null)
  %empty = icmp eq ptr %value, null
  br i1 %empty, label %missing, label %found
missing:
  call void @PyErr_Clear()
  ret i64 0
found:
  call void @Py_DecRef(ptr %value)
  %address = ptrtoint ptr %value to i64
  ret i64 %address
}

; `members` holds the addresses of what `iterate`, a `tp_iter`, should yield for `object`, and 0.
define i64 @rlkit_members_differ(ptr %iterate, ptr %object, ptr %members) nounwind {
start:
  %iterator = call ptr %iterate(ptr %object)
  br label %next
next:
  %number = phi i64 [0, %start], [%following, %next]
  %member = call ptr @PyIter_Next(ptr %iterator)
  call void @Py_DecRef(ptr %member)
  %cell = getelementptr ptr, ptr %members, i64 %number
  %expected = load ptr, ptr %cell
  %following = add i64 %number, 1
  %same = icmp eq ptr %member, %expected
  %some = icmp ne ptr %member, null
  %more = and i1 %same, %some
  br i1 %more, label %next, label %end
end:
  call void @Py_DecRef(ptr %iterator)
  %differ = select i1 %same, i64 0, i64 1
  ret i64 %differ
}

; Returns 1 if `function()` raises, or gives another object than `wanted`, unless that is 0.
define i64 @rlkit_call(ptr %function, ptr %wanted) nounwind {
  %status = call i64 @rlkit_ask(ptr %function, ptr %wanted)
  call void @count_python_turn()
  ret i64 %status
}

; The same, for a function that changes nothing.
define i64 @rlkit_ask(ptr %function, ptr %wanted) nounwind {
  %result = call ptr @PyObject_CallNoArgs(ptr %function)
  call void @Py_DecRef(ptr %result)
  %any = icmp eq ptr %wanted, null
  %returned = icmp ne ptr %result, null
  %same = icmp eq ptr %result, %wanted
  %fine = select i1 %any, i1 %returned, i1 %same
  %status = select i1 %fine, i64 0, i64 1
  ret i64 %status
}

; Stores `read()` in `cell`, if it is a float or an int. `kinds` holds those two types, and then
; the size of the cell.
define i64 @rlkit_read_float(ptr %read, ptr %cell, ptr %kinds) nounwind {
  %parts = load {ptr, ptr, i64}, ptr %kinds
  %object = call ptr @PyObject_CallNoArgs(ptr %read)
  %raised = icmp eq ptr %object, null
  br i1 %raised, label %other, label %test
test:
  %type = call ptr @PyObject_Type(ptr %object)
  %float = extractvalue {ptr, ptr, i64} %parts, 0
  %int = extractvalue {ptr, ptr, i64} %parts, 1
  %derives = call i32 @PyType_IsSubtype(ptr %type, ptr %float)
  call void @Py_DecRef(ptr %type)
  %is_float = icmp ne i32 %derives, 0
  %is_int = icmp eq ptr %type, %int
  %is_number = or i1 %is_float, %is_int
  br i1 %is_number, label %number, label %other
number:
  %value = call double @PyFloat_AsDouble(ptr %object)
  call void @Py_DecRef(ptr %object)
  %narrow = fptrunc double %value to float
  %error = call ptr @PyErr_Occurred()
  %status = ptrtoint ptr %error to i64
  %size = extractvalue {ptr, ptr, i64} %parts, 2
  %is_wide = icmp eq i64 %size, 8
  br i1 %is_wide, label %as_double, label %as_float
as_double:
  store double %value, ptr %cell
  ret i64 %status
as_float:
  store float %narrow, ptr %cell
  ret i64 %status
other:
  call void @Py_DecRef(ptr %object)
  ret i64 1
}

; `place` holds a cell with a dict and a position in it, a key, a type and a cell. Stores the
; dict's next entry in the last cell. Returns 0 if the entry is of exactly that type, 1 if of
; another, and 2 if there is none or it has another key.
define i64 @rlkit_look_up(ptr %place) nounwind {
  %name = alloca ptr
  %parts = load [4 x ptr], ptr %place
  %parent = extractvalue [4 x ptr] %parts, 0
  %cell = extractvalue [4 x ptr] %parts, 3
  %dict = load ptr, ptr %parent
  %position = getelementptr i64, ptr %parent, i64 1
  %count = call i32 @PyDict_Next(ptr %dict, ptr %position, ptr %name, ptr %cell)
  %absent = icmp eq i32 %count, 0
  br i1 %absent, label %missing, label %compare
compare:
  %given = load ptr, ptr %name
  %key = extractvalue [4 x ptr] %parts, 1
  %equal = call i32 @PyObject_RichCompareBool(ptr %given, ptr %key, i32 2) ; Py_EQ
  %same_key = icmp eq i32 %equal, 1
  br i1 %same_key, label %found, label %missing
missing:
  ret i64 2
found:
  %entry = load ptr, ptr %cell
  %type = call ptr @PyObject_Type(ptr %entry)
  call void @Py_DecRef(ptr %type)
  %wanted = extractvalue [4 x ptr] %parts, 2
  %other = icmp ne ptr %type, %wanted
  %status = zext i1 %other to i64
  ret i64 %status
}

; `look_up` for a dict, or for an object such as a Batch, whose attributes then go in the `cell`.
; Returns their number, or -1.
define i64 @rlkit_open_dict(ptr %place, ptr %cell, ptr %dict_type) nounwind {
  %status = call i64 @rlkit_look_up(ptr %place)
  switch i64 %status, label %none [i64 0, label %count  i64 1, label %object]
object:
  %entry = load ptr, ptr %cell
  %derives = call i32 @PyObject_IsInstance(ptr %entry, ptr %dict_type)
  %plain = icmp eq i32 %derives, 0
  br i1 %plain, label %open, label %none ; an OrderedDict's attributes are not its entries
open:
  %attributes = call ptr @PyObject_GenericGetDict(ptr %entry, ptr null)
  call void @Py_DecRef(ptr %attributes)
  store ptr %attributes, ptr %cell
  %lacks = icmp eq ptr %attributes, null
  br i1 %lacks, label %none, label %count
count:
  %position = getelementptr i64, ptr %cell, i64 1
  store i64 0, ptr %position
  %dict = load ptr, ptr %cell
  %size = call i64 @PyDict_Size(ptr %dict)
  ret i64 %size
none:
  call void @PyErr_Clear()
  ret i64 -1
}

; Copies the array in `cell` to `target`, or returns 1. `layout` holds the string "dtype", and the
; dtype, rank and shape that the array must have.
%Py_buffer = type {ptr, ptr, i64, i64, i32, i32, ptr, ptr, ptr, ptr, ptr}
define i64 @rlkit_load_array(ptr %cell, ptr %target, ptr %layout) nounwind {
  %view = alloca %Py_buffer
  %array = load ptr, ptr %cell
  %parts = load {ptr, ptr, i64}, ptr %layout
  %name = extractvalue {ptr, ptr, i64} %parts, 0
  %wanted = extractvalue {ptr, ptr, i64} %parts, 1
  %dtype = call ptr @PyObject_GetAttr(ptr %array, ptr %name)
  %equal = call i32 @PyObject_RichCompareBool(ptr %dtype, ptr %wanted, i32 2) ; Py_EQ
  call void @Py_DecRef(ptr %dtype)
  %same_dtype = icmp eq i32 %equal, 1
  br i1 %same_dtype, label %open, label %differs
open:
  %failed = call i32 @PyObject_GetBuffer(ptr %array, ptr %view, i32 24) ; PyBUF_STRIDES
  %opened = icmp eq i32 %failed, 0
  br i1 %opened, label %rank, label %differs
rank:
  %buffer = load %Py_buffer, ptr %view
  %ndim = extractvalue %Py_buffer %buffer, 5
  %axes = sext i32 %ndim to i64
  %wanted_axes = extractvalue {ptr, ptr, i64} %parts, 2
  %same_rank = icmp eq i64 %axes, %wanted_axes
  br i1 %same_rank, label %shape, label %release
shape:
  %sizes = extractvalue %Py_buffer %buffer, 7
  %wanted_sizes = getelementptr i64, ptr %layout, i64 3
  %bytes = mul i64 %axes, 8
  %order = call i32 @memcmp(ptr %sizes, ptr %wanted_sizes, i64 %bytes)
  %same_shape = icmp eq i32 %order, 0
  br i1 %same_shape, label %copy, label %release
copy:
  %length = extractvalue %Py_buffer %buffer, 2
  %copied = call i32 @PyBuffer_ToContiguous(ptr %target, ptr %view, i64 %length, i8 signext 67)
  %outcome = sext i32 %copied to i64
  br label %release
release:
  %status = phi i64 [1, %rank], [1, %shape], [%outcome, %copy]
  call void @PyBuffer_Release(ptr %view)
  ret i64 %status
differs:
  ret i64 1
}

; Counts a call, unless it would be one of the `first` or a multiple of `every`.
define i64 @rlkit_count_call(ptr %calls, i64 %first, i64 %every) nounwind {
  %before = load i64, ptr %calls
  %number = add i64 %before, 1
  %early = icmp ule i64 %number, %first
  %rest = urem i64 %number, %every
  %due = icmp eq i64 %rest, 0
  %stops = or i1 %early, %due
  %count = select i1 %stops, i64 %before, i64 %number
  store i64 %count, ptr %calls
  %status = zext i1 %stops to i64
  ret i64 %status
}

; Runs `rows` and counts `left` down, until that is 0. About once a millisecond it calls `pause`, a
; function in Python, in which the interpreter handles signals and gives other threads their turn.
@paused_at = internal global i64 0
define i64 @rlkit_repeat(ptr %left, ptr %rows, ptr %pause) nounwind {
start:
  %clock = alloca {i64, i32}, align 16
  br label %test
test:
  %count = load i64, ptr %left
  %more = icmp sgt i64 %count, 0
  br i1 %more, label %look, label %end
look:
  call i32 @timespec_get(ptr %clock, i32 1) ; TIME_UTC
  %time = load {i64, i32}, ptr %clock
  %seconds = extractvalue {i64, i32} %time, 0
  %nanoseconds = extractvalue {i64, i32} %time, 1
  %high = shl i64 %seconds, 10
  %part = lshr i32 %nanoseconds, 20
  %low = zext i32 %part to i64
  %now = or i64 %high, %low
  %then = load i64, ptr @paused_at
  %is_due = icmp ne i64 %now, %then
  br i1 %is_due, label %wait, label %run
wait:
  store i64 %now, ptr @paused_at
  %failed = call i64 @rlkit_call(ptr %pause, ptr null)
  %goes_on = icmp eq i64 %failed, 0
  br i1 %goes_on, label %run, label %end
run:
  %stopped = call i64 @run_rows(ptr %rows)
  %fine = icmp eq i64 %stopped, 0
  br i1 %fine, label %next, label %end
next:
  %fewer = sub i64 %count, 1
  store i64 %fewer, ptr %left
  br label %test
end:
  %status = phi i64 [0, %test], [1, %wait], [1, %run]
  ret i64 %status
}

; Runs `rows` unless they have passed, as `seen` remembers, since Python last had a turn.
define i64 @rlkit_run_after_python(ptr %seen, ptr %rows) nounwind {
start:
  %then = load i64, ptr %seen
  %now = load i64, ptr @python_turns
  %same = icmp eq i64 %then, %now
  br i1 %same, label %end, label %run
run:
  %stopped = call i64 @run_rows(ptr %rows)
  %fine = icmp eq i64 %stopped, 0
  br i1 %fine, label %keep, label %end
keep:
  store i64 %now, ptr %seen
  br label %end
end:
  %status = phi i64 [0, %start], [1, %run], [0, %keep]
  ret i64 %status
}

; Runs the rows that `cell` picks among `tables`.
define i64 @rlkit_switch(ptr %cell, ptr %tables) nounwind {
  %number = load i64, ptr %cell
  %entry = getelementptr ptr, ptr %tables, i64 %number
  %rows = load ptr, ptr %entry
  %stopped = call i64 @run_rows(ptr %rows)
  ret i64 %stopped
}

; `slot` holds a cell, some rows, and 0 or the `acquire`, `release` and `locked` of a lock to run
; them under, and then `False`. If one stops without an exception, its number goes in the cell and
; `finish` is called.
define i64 @rlkit_attempt(ptr %slot, ptr %finish) nounwind {
start:
  %type = alloca ptr
  %value = alloca ptr
  %trace = alloca ptr
  %parts = load [6 x ptr], ptr %slot
  %acquire = extractvalue [6 x ptr] %parts, 2
  %release = extractvalue [6 x ptr] %parts, 3
  %is_free = icmp eq ptr %acquire, null
  br i1 %is_free, label %run, label %lock
lock:
  %locked = extractvalue [6 x ptr] %parts, 4
  %false = extractvalue [6 x ptr] %parts, 5
  %waits = call i64 @rlkit_ask(ptr %locked, ptr %false)
  %at_once = icmp eq i64 %waits, 0
  %caller = select i1 %at_once, ptr @rlkit_ask, ptr @rlkit_call ; other threads run while it waits
  %refused = call i64 %caller(ptr %acquire, ptr null)
  %holds = icmp eq i64 %refused, 0
  br i1 %holds, label %run, label %raise
run:
  %rows = extractvalue [6 x ptr] %parts, 1
  %stopped = call i64 @run_rows(ptr %rows)
  br i1 %is_free, label %judge, label %unlock
unlock:
  call void @PyErr_Fetch(ptr %type, ptr %value, ptr %trace)
  call i64 @rlkit_ask(ptr %release, ptr null)
  %old_type = load ptr, ptr %type
  %old_value = load ptr, ptr %value
  %old_trace = load ptr, ptr %trace
  call void @PyErr_Restore(ptr %old_type, ptr %old_value, ptr %old_trace)
  br label %judge
judge:
  %fine = icmp eq i64 %stopped, 0
  br i1 %fine, label %end, label %ask
ask:
  %error = call ptr @PyErr_Occurred()
  %calm = icmp eq ptr %error, null
  br i1 %calm, label %python, label %raise
python:
  store i64 %stopped, ptr %slot
  %status = call i64 @rlkit_call(ptr %finish, ptr null)
  ret i64 %status
raise:
  ret i64 1
end:
  ret i64 0
}

; Runs one row, and keeps its result in `cell`.
define i64 @rlkit_evaluate(ptr %cell, ptr %cells) nounwind {
  %row = load %Row, ptr %cells
  %function = extractvalue %Row %row, 0
  %a = extractvalue %Row %row, 1
  %b = extractvalue %Row %row, 2
  %c = extractvalue %Row %row, 3
  %result = call i64 %function(ptr %a, ptr %b, ptr %c)
  store i64 %result, ptr %cell
  ret i64 0
}

define i64 @rlkit_assign(ptr %cell, i64 %value) nounwind {
  store i64 %value, ptr %cell
  ret i64 0
}

define i64 @rlkit_count_up(ptr %cell) nounwind {
  %before = load i64, ptr %cell
  %after = add i64 %before, 1
  store i64 %after, ptr %cell
  ret i64 0
}

define i64 @rlkit_is_outside(ptr %cell, i64 %low, i64 %high) nounwind {
  %value = load i64, ptr %cell
  %below = icmp slt i64 %value, %low
  %above = icmp sgt i64 %value, %high
  %outside = or i1 %below, %above
  %status = zext i1 %outside to i64
  ret i64 %status
}

; `dict[key] += ` the number in `cell`.
define i64 @rlkit_increase(ptr %dict, ptr %key, ptr %cell) nounwind {
start:
  %old = call ptr @PyObject_GetItem(ptr %dict, ptr %key)
  %missing = icmp eq ptr %old, null
  br i1 %missing, label %raise, label %add
add:
  %number = load i64, ptr %cell
  %amount = call ptr @PyLong_FromLongLong(i64 %number)
  %new = call ptr @PyNumber_Add(ptr %old, ptr %amount)
  call void @Py_DecRef(ptr %old)
  call void @Py_DecRef(ptr %amount)
  %failed = icmp eq ptr %new, null
  br i1 %failed, label %raise, label %store
store:
  %outcome = call i32 @PyObject_SetItem(ptr %dict, ptr %key, ptr %new)
  call void @Py_DecRef(ptr %new)
  call void @count_python_turn()
  %status = sext i32 %outcome to i64
  ret i64 %status
raise:
  ret i64 1
}

; `series` holds a position, a length, the address of so many values, a cell and the size of one.
; Copies the next value to the cell or, if it `writes`, from it. Returns 1 at the end.
define i64 @rlkit_next_in_series(ptr %series, i64 %writes) nounwind {
start:
  %parts = load {i64, i64, ptr, ptr, i64}, ptr %series
  %position = extractvalue {i64, i64, ptr, ptr, i64} %parts, 0
  %length = extractvalue {i64, i64, ptr, ptr, i64} %parts, 1
  %inside = icmp slt i64 %position, %length
  br i1 %inside, label %copy, label %end
copy:
  %values = extractvalue {i64, i64, ptr, ptr, i64} %parts, 2
  %cell = extractvalue {i64, i64, ptr, ptr, i64} %parts, 3
  %size = extractvalue {i64, i64, ptr, ptr, i64} %parts, 4
  %offset = mul i64 %position, %size
  %value = getelementptr i8, ptr %values, i64 %offset
  %reads = icmp eq i64 %writes, 0
  %target = select i1 %reads, ptr %cell, ptr %value
  %source = select i1 %reads, ptr %value, ptr %cell
  call ptr @memmove(ptr %target, ptr %source, i64 %size)
  %next = add i64 %position, 1
  store i64 %next, ptr %series
  ret i64 0
end:
  ret i64 1
}

; A watcher of dicts, which counts the changes of each in a word that its address picks.
@rlkit_dict_counters = internal global [DICT_COUNTERS x i64] zeroinitializer
define i32 @rlkit_count_change(i32 %event, i64 %dict) nounwind {
  %line = udiv i64 %dict, 64
  %index = urem i64 %line, DICT_COUNTERS
  %counter = getelementptr i64, ptr @rlkit_dict_counters, i64 %index
  %count = load i64, ptr %counter
  %more = add i64 %count, 1
  store i64 %more, ptr %counter
  ret i32 0
}
define ptr @rlkit_find_counters() nounwind {
  ret ptr @rlkit_dict_counters
}
""".replace("DICT_COUNTERS", str(DICT_COUNTERS))


def function_address(function: Any) -> int:
    """Of a function that ctypes has found in a library."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def python_function(name: str) -> int:
    """The address of a function of CPython's C API."""
    return function_address(getattr(ctypes.pythonapi, name))


@functools.cache
def _functions() -> dict[str, int]:
    imports = {name: python_function(name) for name in re.findall(r"declare .*@(Py\w+)", _SOURCE)}
    return compiler().load(_SOURCE, re.findall(r"define .*@(rlkit_\w+)", _SOURCE), imports)


def runtime_function(name: str) -> int:
    """The address of one of the functions above."""
    return _functions()[f"rlkit_{name}"]


def table_runner(rows: bytes, kept: object) -> Callable[[], int]:
    """A built-in function that runs `rows` while it holds the GIL, and keeps `kept` alive.

    Through ctypes, the call alone would cost more than a small step.
    """
    return _new_runner()((rows, kept))


@functools.cache
def _new_runner() -> Callable[[object], Callable[[], int]]:
    return ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(runtime_function("new_runner"))
