# RVDR-YOLOv8's data: 12 of Weed25's 25 species, each split 8:1:1 in sequence.
data = "data/weed25"

classes = [
    "Abutilon theophrasti",
    "Alligatorweed",
    "Asiatic smartweed",
    "Barnyard grass",
    "Goosefoots",
    "Bidens pilosa",
    "Billygoat weed",
    "Black nightshade",
    "Ceylon spinach",
    "Chinese knotweed",
    "Cocklebur",
    "Common dayflower",
]
# Weed25 itself uses common names for these two.
rename = {"Velvetleaf": "Abutilon theophrasti", "Bidens": "Bidens pilosa"}
roles = dict.fromkeys(classes, "weed")
auto_split = dict(ratios=(8, 1, 1), in_sequence=True)
