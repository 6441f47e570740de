"""Small datasets for every reader. Each function writes one, and gives its reader and settings.

In those of FAULTY that leak, a label says nothing of its picture.
"""

import pkgutil

import numpy as np

from tests.data.samples import (
    SmallGld23k,
    encoded,
    noise,
    picture,
    recompressed,
    save,
    write,
    write_dicom,
    write_frames,
    write_images,
    write_workbook,
)

READERS = {
    "folder": "Folder",
    "table": "Table",
    "npz": "Npz",
    "huggingface": "HuggingFace",
    "own_tensors": "OwnTensors",
    "cifar10": "Cifar10",
    "gld23k": "Gld23k",
    "digits": "Digits",
}
X, Y = np.stack([noise(number) for number in range(90)]), np.arange(90) % 2
SOUND, FAULTY = {}, {}


def case(kind):
    return lambda build: kind.setdefault(build.__name__, build)


def reader(module, root, **options):
    kind = pkgutil.resolve_name(f"fednas.data.{module}:{READERS[module]}")
    return kind(**{"name": module, "root": root and str(root), "image_size": 8} | options)


def loaded(name, folder, **options):
    module, root, settings = (SOUND | FAULTY)[name](folder)
    return reader(module, root, **settings | options).load()


def npz(folder, settings=None, **arrays):
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "x.npz", **arrays)
    return "npz", folder / "x.npz", settings or {}


def table(folder, rows, **settings):
    return "table", write(folder / "t.csv", "\n".join(rows)), settings


def parquet(folder, names, **columns):
    import datasets

    files = [{"bytes": encoded(name), "path": None} for name in names]
    rows = datasets.Dataset.from_dict({"image": files, **columns})
    rows.cast_column("image", datasets.Image()).to_parquet(folder / "train.parquet")
    return "huggingface", folder, {}


def tensors(clients, **more):
    from fednas.data.own_tensors import store

    return "own_tensors", store(clients, **more)[0], {}


def cifar(folder, names):
    for batch, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        records = [bytes([n]) + noise(names[10 * batch + n], 32).tobytes() for n in range(10)]
        write(folder / f"{name}.bin", b"".join(records))
    return "cifar10", folder, {}


def gld23k(folder, small):
    write(folder / "mini_gld_train_split.csv", small.tables["train"])
    write(folder / "mini_gld_test.csv", small.tables["test"])
    for each, photo in small.photos.items():
        write(folder / f"images/{each}.jpg", photo)
    return "gld23k", folder, {"min_user_images": 6}


@case(SOUND)
def digits(folder):
    return "digits", None, {"limit": 200}


@case(SOUND)
def sites_in_folders(folder):
    write_images(folder, *(f"{'ns'[n % 2]}/{'abc'[n % 3]}/{n}.png" for n in range(60)))
    write(folder / "n/a/bad.png", "")
    return "folder", folder, {"limit": 50, "skip_bad": True}


@case(SOUND)
def patients_in_folders(folder):
    write_images(folder, *(f"{'ab'[n % 2]}/p{n % 30}/{n}.png" for n in range(90)))
    return "folder", folder, {"layout": "class/group"}


@case(SOUND)
def sixteen_bits(folder):
    for n in range(60):
        save(folder / f"{'ab'[n % 2]}/{n}.png", X[n, ..., 0].astype(np.uint16) * (257 if n else 9))
    return "folder", folder, {}


@case(SOUND)
def table_with_every_column(folder):
    write_images(folder, *(f"scans/{n}.png" for n in range(60)))
    split = ["train"] * 50 + ["test"] * 10
    rows = [f"scans/{n}.png;{n % 3};{'ns'[n % 2]};p{n // 2};{split[n]}" for n in range(60)]
    return table(folder, ["path;label;client;group;split", *rows])


@case(SOUND)
def medmnist(folder):
    parts = {"train": slice(70), "val": slice(70, 80), "test": slice(80, 90)}
    arrays = {f"{s}_{n}": a[p] for s, p in parts.items() for n, a in (("images", X), ("labels", Y))}
    return npz(folder, **arrays)


@case(SOUND)
def hub_format(folder):
    return parquet(folder, range(60), label=Y[:60], client=list("nnss") * 15)


@case(SOUND)
def declared_classes(folder):
    pair = X.transpose(0, 3, 1, 2), ["A", "a"] * 45
    return tensors({"n": pair}, classes=["a", "unseen", "A"])


@case(SOUND)
def cifar_batches(folder):
    return cifar(folder, range(60))


@case(SOUND)
def landmarks(folder):
    return gld23k(folder, SmallGld23k())


@case(FAULTY)
def copies_at_two_sites(folder):
    for n in range(30):
        save(folder / f"north/{'ab'[n % 2]}/{n}.png", X[n])
        save(folder / f"south/{'ab'[n % 2]}/other{29 - n}.{'bmp' if n % 3 else 'png'}", X[n])
    return "folder", folder, {}


@case(FAULTY)
def copies_in_a_table(folder):
    for n in range(90):
        save(folder / f"{n}.png", X[n % 46])
    return table(folder, ["path,label", *(f"{n}.png,{Y[n]}" for n in range(90))])


@case(FAULTY)
def copies_in_declared_splits(folder):
    return npz(folder, train_images=X, train_labels=Y, test_images=X[:20], test_labels=Y[:20])


@case(FAULTY)
def copies_in_the_hub_format(folder):
    return parquet(folder, [*range(30)] * 2, label=Y[:60], client=list("ns") * 30)


@case(FAULTY)
def copies_in_tensors(folder):
    return tensors(dict.fromkeys("ns", (X.transpose(0, 3, 1, 2), Y)))


@case(FAULTY)
def copies_in_cifar(folder):
    return cifar(folder, [*range(50), *range(5), *range(55, 60)])


@case(FAULTY)
def copies_in_landmarks(folder):
    small = SmallGld23k()
    small.photos[small.test[0][0]] = small.photos[small.chosen[1]]
    return gld23k(folder, small)


@case(FAULTY)
def patient_column(folder):
    write_images(folder, *(f"{n}.png" for n in range(60)))
    rows = [f"{n}.png,{n // 3 % 2},{'ns'[n // 30]},P{n // 3}" for n in range(60)]
    return table(folder, ["path,label,client,patient_id", *rows])


@case(FAULTY)
def patient_in_dicom(folder):
    for n in range(60):
        path = folder / f"{'ns'[n // 30]}/{'ab'[n // 3 % 2]}/{n:02}.dcm"
        write_dicom(path, X[n, ..., 0].copy(), PatientID=f"P{n // 3}")
    return "folder", folder, {}


@case(FAULTY)
def ten_bits_in_dicom(folder):
    for n in range(60):
        stored = X[n, ..., 0].astype(np.uint16) * 4
        write_dicom(folder / f"{'ab'[n % 2]}/{n}.dcm", stored, BitsStored=10, HighBit=9)
    return "folder", folder, {}


@case(FAULTY)
def mirrored_versions(folder):
    for n in range(40):
        save(folder / f"{'ab'[n % 2]}/{n}.png", X[n])
        save(folder / f"{'ab'[n % 2]}/{n}_flipped.png", X[n, :, ::-1])
    return "folder", folder, {}


@case(FAULTY)
def spellings(folder):
    sites = {"north": ["cyst", "benign", "no finding"], "south": ["cyst", "Benign", "No_Finding"]}
    write_images(folder, *(f"{s}/{sites[s][n % 3]}/{n}.png" for s in sites for n in range(15)))
    return "folder", folder, {}


@case(FAULTY)
def spellings_in_tensors(folder):
    return tensors({"n": (X.transpose(0, 3, 1, 2), ["cyst", "Cyst", "clear"] * 30)})


@case(FAULTY)
def excel_errors(folder):
    write_images(folder, *(f"{n}.png" for n in range(60)))
    rows = [[f"{n}.png", ["cyst", "clear", "#N/A"][n % 3]] for n in range(60)]
    return "table", write_workbook(folder / "t.xlsx", [["path", "label"], *rows]), {}


@case(FAULTY)
def named_sites_ignored(folder):
    arrays = {"x_train": X[:60], "y_train": Y[:60], "x_test": X[60:], "y_test": Y[60:]}
    sites = np.repeat(["north", "south", "west"], 20)
    return npz(folder, {"columns": {"client": "site"}}, site=sites, **arrays)


@case(FAULTY)
def marks_ignored(folder):
    return npz(folder, images=X, labels=Y, is_test=np.arange(90) >= 70)


@case(FAULTY)
def uncertain_labels(folder):
    return npz(folder, images=X, labels=np.arange(90) % 3 - 1)


@case(FAULTY)
def all_that_version_4_mends(folder):
    for n in range(24):
        site, label = ("north", "dog") if n % 4 < 2 else ("south", "dogs")
        place = folder / site / (label if n % 2 else "cat")
        save(place / f"P{n}-1.png", np.asarray(picture(n))[:20])
        write(place / f"P{n}-2.jpg", recompressed(picture(n).crop((0, 0, 48, 20))))
        write_frames(folder / site / "no_label" / f"{n}.tif", X[n : n + 3])
    return "folder", folder, {}


def fingerprints(images):
    """Of the images, and of the splits of a global and of a personalized run."""
    from fednas.data.natural import Auto, Natural
    from fednas.data.splits import make_federation

    partition = Auto(clients=2) if images.owners is None else Natural()
    splits = [make_federation(images, partition, 1, each).fingerprint() for each in (False, True)]
    return [each[:16] for each in (images.fingerprint(), *splits)]
