# YOLOv8-MBM's data: one weed, split 6:2:2. Use the images before any offline augmentation.
data = "data/wheat_artemisia"

classes = ["wheat Artemisia"]
rename = {"Artemisia": "wheat Artemisia"}
roles = dict.fromkeys(classes, "weed")
auto_split = dict(ratios=(6, 2, 2))
