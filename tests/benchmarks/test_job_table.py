"""The table of whole jobs shows losses, failures and rows in which nothing was fused."""

from tests.benchmarks import job_table


def row(ms, **more):
    return {"ms": ms, "warm_s": 2.0, "gib": 1.0, "off": 0.0} | more


def test_each_job_stands_beside_its_fastest_peer(tmp_path):
    jobs = {
        "lost": {"eager": row(30), "inductor": row(20), "liger": row(10), "nvprims": row(40, fused=0)},
        "alone": {
            "eager": row(8),
            "inductor": {"failed": "it refuses"},
            "nvprims+graphs": row(4, kinds={"generated": 1.5}, off=0.2),
            "mode": row(9),
        },
    }
    page = tmp_path / "page.md"
    page.write_text("before\n<!-- jobs -->\nold\n<!-- end -->\nafter\n")
    job_table.write(job_table.render(jobs), page)
    lines = page.read_text(encoding="utf-8").splitlines()
    assert lines[4].startswith("| lost | 30.0 | Liger | 10.0 | 40.0 † | 0.75× | 0.25× |")
    assert lines[5].startswith("| alone | 8.00 | Inductor | fails | 4.00 ‡ | 2.00× |  | 9.00 ? | - / 2.0 |")
    assert lines[7].startswith("† Nothing was fused.") and lines[-1] == "after" and "old" not in lines
