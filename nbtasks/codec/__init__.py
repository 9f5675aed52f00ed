"""Values, code and errors as bytes, and back.

Values
    values       the stored form, and which bytes may be loaded; start here
    json_values  JSON, for a store that is not trusted with pickles
    placeholders what stands in stored arguments for another step's value
    containers   long lists and dicts, which an executor loads once and copies for each step
    quick_digests  names for a private store's largest blobs
    encryption   what a secret does
    notes        a step's output, progress and metrics; `bundles` has what it displays
    parameter_names  those of a group's tasks, for `table()`
    format_1     reading the pickles of the first release

Code
    pickling     cloudpickle, fitted to notebooks, with `classes`, `definitions`, `annotations` and `sources`
    shared       objects that must not arrive as a mere copy
    blame        which variable does not pickle; `generators` refuses random ones
    bytecode     what code may import, read and change, for `reach`, `constancy` and `isolation`
    fingerprint  digests that are equal for equal code and data; `survey` also notes what they meet

Errors
    errors       an exception with its traceback, its `frames` and their `variables`
    plain_errors one that is only a type and a message
"""
