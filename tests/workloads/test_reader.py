import pytest

from cktune import InputError, Problem
from cktune.workloads.reader import read_workloads

CLEAN = "name,m,n,k,dtype\nfirst,16,4096,1024,bf16\n"


def read(tmp_path, data, **defaults):
    path = tmp_path / "w.csv"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_workloads([str(path)], **defaults)


@pytest.mark.parametrize(
    ("name", "count"),
    [("quick", 4), ("square", 9), ("llm_decode", 24), ("llm_prefill", 24), ("awkward", 12)],
)
def test_shipped_workloads_load(name, count):
    assert len(read_workloads([name])) == count


def test_options_fill_in_only_what_is_unsaid(tmp_path):
    assert read_workloads(["2X3x4"])[0].problem == Problem(2, 3, 4, "fp16", "rcr")
    assert read(tmp_path, CLEAN, dtype="fp32", layout="rrr")[0].problem == Problem(
        16, 4096, 1024, "bf16", "rrr"
    )


def test_every_field_is_a_column_and_repeats_add_up(tmp_path):
    (item,) = read(
        tmp_path, "m,n,k,dtype,batch,alpha,beta,lda,count\n" + "2,3,4,half,5,0.5,1,8,7\n" * 2
    )
    assert (item.problem, item.count) == (Problem(2, 3, 4, batch=5, alpha=0.5, beta=1, lda=8), 14)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "My shapes\n\n" + CLEAN + ",,,,\n",
        CLEAN.replace("m,n,k", "M,N,K").replace("bf16", "BFloat16"),
        CLEAN.replace("4096", "4096.0"),
        CLEAN.replace("4096", "4.096E+03"),
        CLEAN.replace("dtype\n", "Data Type\n,-,-,-,-\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "  "),
        CLEAN.replace("bf16", "torch.bfloat16"),
        "# " + CLEAN + "Total,,,,\n",
        "[rank0]: " + CLEAN.replace("\nfirst", "\n[rank0]: first"),
        "|name|m|n|k|dtype|\n|---|---|---|---|---|\n|first|16|4096|1024|bf16|\n",
        '"name","m","n","k","dtype"\n"first","16","4096","1024","bf16"',
        '[{"name": "first", "M": 16, "N": 4096.0, "K": "1024", "dtype": "bf16", "beta": null}]',
    ],
)
def test_files_as_people_save_them_read_the_same(tmp_path, data):
    assert read(tmp_path, data) == read(tmp_path, CLEAN)


def test_a_row_of_totals_is_no_problem(tmp_path):
    with pytest.warns(UserWarning, match="line 3: the row 'Total'"):
        assert len(read(tmp_path, CLEAN + "Total,17,4096,1024,bf16\n")) == 1


@pytest.mark.parametrize("data", ["m,n,k,layer\n1,1,1,8\n", '[{"m":1,"n":1,"k":1,"layer":8}]'])
def test_an_unknown_column_is_named(tmp_path, data):
    with pytest.warns(UserWarning, match="layer"):
        read(tmp_path, data, dtype="fp16")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN.replace("4096", "4.096"), "line 2: n is '4.096'"),
        (CLEAN.replace("4096", "4,096"), "more cells"),
        (CLEAN.replace("16,", "0,", 1), "m is 0"),
        (CLEAN.replace("1024", ""), "k is empty"),
        ("m,n,k\n1,1,1\n", "--dtype"),
        ("m,n,k,m\n", "twice"),
        ("m,n,k,dtype\n1,1,1,half\n#DIV/0!,2,3,half\n", "line 3: m is '#DIV/0!'"),
        (CLEAN.replace("4096", "4.10E+03"), "rounded"),
        ('m,n,k,name\n1,1,1,"a\n2,2,2,b\n', "quote"),
        ("m,n,k\n", "no problems"),
        ("", "no header"),
        ("m,n,k,dtype,bias\n1,1,1,fp16,maybe\n", "true or false"),
        ("m;n;k;dtype\n1;4,096;1;fp16\n", "line 2: n is '4,096', which is ambiguous"),
        ("m,n,k,count\n16,4,096,1024,\n", "k is '096', which is ambiguous"),
        ("m,n,k,dtype\n1,1,1,fp16\n2;2;2;fp16\n", "line 3"),
        (CLEAN.replace("first", "café").encode("cp1252"), "Save the file as UTF-8"),
        (b"\x80\x81", "UTF-8"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused_with_the_cause(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, data)
