"""The check for circles of imports finds those that there are, and no others."""

import pytest

from rust_structure import circles


@pytest.mark.parametrize(
    ("code", "is_circle"),
    [
        ("use crate::a::A;", True),
        ("use crate::{c::{self, Other}, Renamed};", True),
        ("use super::super::a;", True),
        ("fn f() { crate::a::A::new(); }", True),
        ("use crate::a::A as _; use crate::Other as _;", True),
        ("use crate::Other;", False),
        ("use other_crate::a::A;", False),
        ('/// [`crate::a::A`]\nconst S: &str = "crate::a::A";', False),
        ("#[cfg(test)]\nmod tests {\n    use crate::a::A;\n}\n", False),
    ],
)
def test_circles(tmp_path, code, is_circle):
    files = {
        "lib.rs": "mod a; mod b; mod c; pub use a::A as Renamed; pub use c::Other;",
        "a.rs": "use crate::b::B; pub struct A;",
        "b/mod.rs": "mod inner; pub use self::inner::B;",
        "b/inner.rs": f"pub struct B;\n{code}",
        "c.rs": "pub struct Other;",
    }
    (tmp_path / "b").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    found = [{file.name for file in circle} for circle in circles(tmp_path)]
    assert found == ([{"a.rs", "inner.rs"}] if is_circle else [])
