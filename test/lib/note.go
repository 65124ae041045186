// Checks what the morphreg command writes, with Go's sumdb/note and sumdb/tlog.
//
//	note keygen NAME         prints a private key and its public half
//	note KEY FILE...         prints a line for each checkpoint or proof
//
// The line is "ok ORIGIN SIZE ROOT", or "bad" and the reason.
package main

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

type record struct {
	Chain     *string   `json:"chain"`
	AgentID   *string   `json:"agent_id"`
	ThreadID  *string   `json:"thread_id"`
	Seq       int64     `json:"seq"`
	CreatedAt time.Time `json:"created_at"`
	PrevHash  string    `json:"prev_hash"`
	Content   *string   `json:"content"`
	Digest    string    `json:"digest"`
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// As docs/chain-formats.md describes it.
func (r record) hash() []byte {
	data := append([]byte("morphreg:chain:v1\x00"), must(hex.DecodeString(r.PrevHash))...)
	data = binary.BigEndian.AppendUint64(data, uint64(r.Seq))
	data = binary.BigEndian.AppendUint64(data, uint64(r.CreatedAt.UnixMicro()))
	for _, text := range []*string{r.Chain, r.AgentID, r.ThreadID} {
		if text == nil {
			data = binary.BigEndian.AppendUint32(data, 0xffffffff)
		} else {
			data = append(binary.BigEndian.AppendUint32(data, uint32(len(*text))), *text...)
		}
	}
	digest := must(hex.DecodeString(r.Digest))
	if r.Content != nil {
		sum := sha256.Sum256([]byte(*r.Content))
		digest = sum[:]
	}
	sum := sha256.Sum256(append(data, digest...))
	return sum[:]
}

func checkProof(lines []string, size int64, root tlog.Hash) error {
	var r record
	extra := must(base64.StdEncoding.DecodeString(strings.TrimPrefix(lines[0], "extra ")))
	if err := json.Unmarshal(extra, &r); err != nil {
		return err
	}
	index := must(strconv.ParseInt(strings.TrimPrefix(lines[1], "index "), 10, 64))
	var path tlog.RecordProof
	for _, line := range lines[2:] {
		path = append(path, must(tlog.ParseHash(line)))
	}
	return tlog.CheckRecord(path, size, root, index, tlog.RecordHash(r.hash()))
}

func check(data []byte, key note.Verifier) (string, error) {
	var proof []byte
	if bytes.HasPrefix(data, []byte("c2sp.org/tlog-proof@v1\n")) {
		proof, data, _ = bytes.Cut(data, []byte("\n\n"))
	}
	signed, err := note.Open(data, note.VerifierList(key))
	if err != nil {
		return "", err
	}
	lines := strings.Split(signed.Text, "\n")
	size, root := must(strconv.ParseInt(lines[1], 10, 64)), must(tlog.ParseHash(lines[2]))
	if proof != nil {
		err = checkProof(strings.Split(string(proof), "\n")[1:], size, root)
	}
	return fmt.Sprintf("%s %d %x", lines[0], size, root[:]), err
}

func main() {
	if os.Args[1] == "keygen" {
		private, public, err := note.GenerateKey(rand.Reader, os.Args[2])
		fmt.Println(must(private, err), public)
		return
	}
	key := must(note.NewVerifier(os.Args[1]))
	for _, path := range os.Args[2:] {
		if summary, err := check(must(os.ReadFile(path)), key); err == nil {
			fmt.Println("ok", summary)
		} else {
			fmt.Println("bad", err)
		}
	}
}
