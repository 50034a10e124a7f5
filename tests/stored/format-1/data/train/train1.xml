<annotation><size><width>97</width><height>61</height></size>
<object><name>thing</name><bndbox><xmin>20</xmin><ymin>9</ymin><xmax>59</xmax><ymax>52</ymax></bndbox></object>
</annotation>