# Data defaults, which every config inherits.
data = None  # path of the annotated dataset; None generates the synthetic demo dataset
size = None  # input size in pixels; None is 640, or the demo dataset's image size
tile = None  # slice images into square tiles of this size, in original image pixels
cache_gb = 4  # cache size for decoded images; uncached images are decoded on each access

classes = None  # class names to keep, in order; None keeps all classes in the dataset
rename = {}  # {"old name": "new name"}, applied before `classes`
roles = {}  # {"name": "crop" or "weed"}, for classes whose annotations specify no role
exif_frame = None  # "stored" or "upright"; needed only if the data check asks for it
auto_split = {}  # for data with no val split: dict(ratios=, seed=, group_by=, in_sequence=)
