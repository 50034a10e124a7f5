<annotation><size><width>97</width><height>61</height></size>
<object><name>thing</name><bndbox><xmin>11</xmin><ymin>9</ymin><xmax>50</xmax><ymax>52</ymax></bndbox></object>
</annotation>