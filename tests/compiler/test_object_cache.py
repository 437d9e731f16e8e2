"""The object code of native functions is reused by other processes, unless it is stale or damaged."""

from support.cluster import run_python, write_script

SCRIPT = """
    import sys
    from tidegate.compiler.backend import jit
    from tidegate.compiler.backend.primitives import allocate_words, load_word, memcpy, store_word

    OFFSET = int(sys.argv[1])

    def copy_number(number):
        words = allocate_words(2)
        store_word(words, 0, number + OFFSET)
        memcpy(words + 8, words, 8)
        return load_word(words, 1)

    compile_assembly = jit.compile_assembly
    jit.compile_assembly = lambda assembly: print("compiled", end=" ") or compile_assembly(assembly)
    print(jit.compile_native_function(copy_number)(10))
"""


def test_object_code_is_reused_only_while_it_is_valid(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPYCACHEPREFIX", raising=False)
    script = write_script(tmp_path / "native.py", SCRIPT)

    assert [run_python(script, offset).stdout.strip() for offset in (1, 1, 2)] == ["compiled 11", "11", "compiled 12"]

    [path] = (tmp_path / "__pycache__").iterdir()
    path.write_bytes(path.read_bytes()[:-100])
    assert run_python(script, 2).stdout.strip() == "compiled 12"
