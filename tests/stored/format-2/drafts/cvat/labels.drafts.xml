<?xml version='1.0' encoding='utf-8'?>
<annotations>
  <version>1.1</version>
  <meta>
    <task>
      <labels>
        <label>
          <name>board</name>
        </label>
        <label>
          <name>dice</name>
        </label>
        <label>
          <name>target</name>
        </label>
      </labels>
    </task>
  </meta>
  <image id="0" name="accepted.jpg" width="128" height="96">
    <box label="target" occluded="0" xtl="39" ytl="52" xbr="78" ybr="92" z_order="0"/>
  </image>
  <image id="1" name="corrected.jpg" width="128" height="96">
    <box label="dice" occluded="0" xtl="18" ytl="9" xbr="80" ybr="62" z_order="0"/>
  </image>
  <image id="2" name="empty.jpg" width="128" height="96"/>
  <image id="3" name="untouched.jpg" width="128" height="96">
    <box label="board" occluded="0" xtl="41" ytl="35" xbr="97" ybr="85" z_order="0"/>
  </image>
</annotations>
