package protocol

import (
	"bytes"
	"math/rand"
	"reflect"
	"testing"
)

// fill gives every field a small value of its own, so that one which a layout leaves out is missed.
func fill(v reflect.Value, random *rand.Rand) {
	switch n := 1 + random.Intn(MaxMembers-1); v.Kind() {
	case reflect.Struct:
		for i := range v.NumField() {
			fill(v.Field(i), random)
		}
	case reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 2, 2))
		fallthrough
	case reflect.Array:
		for i := range v.Len() {
			fill(v.Index(i), random)
		}
	case reflect.String:
		v.SetString(string(rune('A' + n)))
	case reflect.Bool:
		v.SetBool(true)
	default:
		v.Set(reflect.ValueOf(n).Convert(v.Type()))
	}
}

func samples() (all []Message) {
	random := rand.New(rand.NewSource(1))
	for _, kind := range Kinds {
		m := reflect.New(reflect.TypeOf(kind).Elem())
		fill(m.Elem(), random)
		all = append(all, m.Interface().(Message))
	}
	return all
}

func TestMessagesArriveWholeOrNotAtAll(t *testing.T) {
	for _, m := range samples() {
		b := Append(nil, 7, m)
		if tag, got, err := Parse(b); err != nil || tag != 7 || !reflect.DeepEqual(got, m) {
			t.Errorf("%#v has become %#v (%v)", m, got, err)
		}
		for n := range b {
			if _, got, err := Parse(b[:n]); err == nil {
				t.Errorf("%d of the %d bytes of a %T read as %#v", n, len(b), m, got)
			}
		}
		if _, _, err := Parse(append(b, 0)); err == nil {
			t.Errorf("a %T with a byte too many was taken", m)
		}
	}
}

func FuzzFrames(f *testing.F) {
	for _, m := range samples() {
		f.Add(appendFrame(nil, 1, m, 0))
	}
	f.Add(appendFrame(nil, 0, &Upload{}, MaxPayload+1))
	f.Add([]byte("\xff\xff\xff\xff\x00\x00\x00\x00"))
	f.Fuzz(func(t *testing.T, data []byte) {
		var room []byte
		frame, _, err := readFrame(bytes.NewReader(data), &room)
		if len(room) > maxMessage || frame.Payload > MaxPayload {
			t.Fatalf("a frame has claimed %d and %d bytes", len(room), frame.Payload)
		} else if err != nil {
			return
		}
		again, _, err := readFrame(bytes.NewReader(appendFrame(nil, frame.Tag, frame.Message, frame.Payload)), &room)
		if err != nil || again.Tag != frame.Tag || again.Payload != frame.Payload || reflect.TypeOf(again.Message) != reflect.TypeOf(frame.Message) {
			t.Errorf("%#v has become %#v (%v)", frame, again, err)
		}
	})
}
